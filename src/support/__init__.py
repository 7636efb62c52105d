"""Plumbing that every layer uses: files, plugins, progress and forks."""
