"""Recognizes norms in an FX graph of torch's calls, and replaces them. It imports no kernel."""
