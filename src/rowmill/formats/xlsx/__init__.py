"""Excel workbooks. They are read as a stream, since openpyxl holds every string in memory."""
