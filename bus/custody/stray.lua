#!lua flags=allow-oom
-- Remove a key that the archive does not use, unless a seal may have taken its name since that was judged.
-- KEYS: lock, that key, the log's. ARGV: holder, the last position sealed then. Reply: 0 if it has moved.
if left_stream(KEYS[3]) ~= tonumber(ARGV[2]) then return 0 end
redis.call('UNLINK', KEYS[2])
return 1
