"""What a traced module needs in order to run."""
