"""An operation's plans: their cache, plan files, and explanations."""
