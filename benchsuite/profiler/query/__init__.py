"""Queries on a finished profile. They need only the standard library, and treat live and stored profiles alike."""
