"""The HTTP APIs: `public.py` assembles the API port, and `admin.py` the admin port."""
