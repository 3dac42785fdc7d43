"""Excel workbooks, streamed as XML.

openpyxl supplies the rules for dates. Its reader holds every string of a workbook in memory, and
its writer rounds numbers to 16 digits, cuts long text and stamps the time, so neither is used.
"""
