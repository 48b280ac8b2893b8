"""Running a function in a forked child."""

import multiprocessing

import pytest

import tensorops as to


def in_forked_child(function):
    """Its result, or the message of its error."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system does not fork")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def report():
        try:
            sender.send(function())
        except to.TensorOpsError as error:
            sender.send(str(error))

    child = context.Process(target=report)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()
