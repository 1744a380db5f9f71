"""Other tools' files: a reader or writer for each, and the rules by which those tools hand out GPUs."""
