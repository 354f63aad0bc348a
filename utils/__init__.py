"""What all commands share: files, the console, statistics, and questions about a model."""
