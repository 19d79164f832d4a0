#!lua flags=allow-oom
-- Put a copy in the place of the log, together with the few entries appended since it was made.
-- KEYS: lock, the copy, log, heads.
-- ARGV: holder, the copy's last position, its stamp, 1 if it replaces a log (0: there must be none).
-- Reply: 1 if done, 0 if the log is in the way, -1 if a failover has taken part of either.
local copy, log, heads, copied = KEYS[2], KEYS[3], KEYS[4], tonumber(ARGV[2])
local MAX_ENTRIES, MAX_BYTES = 2000, 8 * 1024 * 1024
if redis.call('HGET', KEYS[1], 'holder') ~= ARGV[1] then return redis.error_reply('ERR custody lock lost') end
if redis.call('HGET', KEYS[1], 'swapped') == copy then return 1 end -- a resend
if redis.call('XLEN', copy) ~= copied then return -1 end

local head = redis.call('XLEN', log)
if ARGV[4] == '1' then
  if not holds(log, copied, ARGV[3]) then return -1 end
  if head - copied > MAX_ENTRIES then return 0 end
  local newer, bytes = {}, 0
  for position = copied + 1, head do
    newer[#newer + 1] = row_at(log, position)
    bytes = bytes + #newer[#newer][2][6]
    if bytes > MAX_BYTES then return 0 end
  end
  for _, row in ipairs(newer) do redis.call('XADD', copy, row[1], unpack(row[2])) end
elseif head > 0 then
  return 0
end

redis.call('UNLINK', log, heads)
redis.call('RENAME', copy, log)
-- A decision in flight has not seen an imported history, and a head may name what was erased: ask all again.
redis.call('HSET', heads, '', redis.call('XLEN', log))
redis.call('HSET', KEYS[1], 'swapped', copy)
return 1
