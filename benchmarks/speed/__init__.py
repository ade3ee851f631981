"""flowkit's speed beside its peers, its floors and itself."""
