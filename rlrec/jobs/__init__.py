"""Whole jobs: the public function behind each command."""
