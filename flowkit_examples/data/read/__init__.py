"""Users' files, one module for each kind."""
