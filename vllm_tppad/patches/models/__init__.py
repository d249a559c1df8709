"""One file for each family that needs code. Most need only the tables in `layout/families.py`."""
