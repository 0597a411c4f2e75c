"""Process life: bind, load, ready, drain, and clean up once."""
