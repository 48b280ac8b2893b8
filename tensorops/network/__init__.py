"""From an operation's operands to a sequence of problems, and the memory between them."""
