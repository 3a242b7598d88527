"""Elastic pipelines, which go on when ranks are lost, and take in new ones."""
