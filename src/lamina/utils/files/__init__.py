"""Users' files: read however they were saved, and written without ever damaging the old one."""
