"""Running a computation tile by tile, for arrays that lie in files or do not fit on the device."""
