-- Store a segment of an import under its final name, where nothing reads it until the catalog is swapped in.
-- KEYS: lock, the copy's catalog, the log's (3), the segment, then its pages of stamps.
-- ARGV: holder, then what `store_segment` takes.
-- Reply: 0 if the tenant has a log of its own by now.
local _, head = find_log(KEYS[3])
if head > 0 then return 0 end
store_segment(KEYS[2], 6, 2)
return 1
