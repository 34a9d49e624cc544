"""What is kept on disk: records, the config file and locks."""
