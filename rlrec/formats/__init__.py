"""Other tools' formats: a module for each, with its export beside its import."""
