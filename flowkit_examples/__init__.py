"""Complete models, built from flowkit's public names: ``cnf_video``, ``vitae`` and ``align``."""
