"""Fitting many sandboxes on a host: seeing what each uses, and taking back what it can spare."""
