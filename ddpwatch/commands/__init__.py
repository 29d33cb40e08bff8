"""One module for each command, which wires the layers below together."""
