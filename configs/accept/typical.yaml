rule: typical # lossy
