"""HDF5 files of equally sized clouds: the releases of ModelNet and ShapeNet Part, and users' own."""
