"""Events, incident folders and terminal text."""
