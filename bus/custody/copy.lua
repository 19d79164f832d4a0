#!lua flags=allow-oom
-- Add entries to a copy of the stream. It runs on a full Redis, from which a purge is the way out.
-- KEYS: lock, the copy.
-- ARGV: holder, the copy's length so far, the next position, then at, stamp and event of each entry.
-- Reply: 0 if earlier entries are missing from the copy.
local surplus, position = redis.call('XLEN', KEYS[2]) - ARGV[2], tonumber(ARGV[3])
if surplus < 0 then return 0 end
if surplus > 0 then return 1 end -- a resend
for at = 4, #ARGV, 3 do
  local id = string.format('%d-0', position)
  redis.call('XADD', KEYS[2], id, 'at', ARGV[at], 'stamp', ARGV[at + 1], 'event', ARGV[at + 2])
  position = position + 1
end
return 1
