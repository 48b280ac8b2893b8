"""What whole programs gain or lose with the default options. `suite` lists the cases.

Nothing is imported here, because the `start` case times the import of tensorops in a process that has loaded this file.
"""
