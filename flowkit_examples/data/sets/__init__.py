"""Built-in and public sets."""
