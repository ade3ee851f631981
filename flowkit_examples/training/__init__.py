"""The one training loop, run folders, pictures and reports. Private to the applications."""
