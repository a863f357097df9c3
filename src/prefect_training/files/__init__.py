"""Users' folders: the one walker, what stays behind, what is uploaded, and locations as they were written."""
