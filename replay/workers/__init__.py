"""One executor interface, with back ends for this machine and for a Dask cluster."""
