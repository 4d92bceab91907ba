"""`wavenorm.patch`: trace a norm module, rewrite the trace, and run that in its place."""
