"""Whether a command starts, and with what. It asks the layers below, and knows no family."""
