#!lua flags=allow-oom
-- Lets projectors that keep colliding take turns. It only saves work: commits are safe without it.
-- KEYS: turns (a stream, so that waiters can block on it), checkpoints.
-- ARGV: none to end a turn; else the position wanted, a turn's length in ms, and the groups.
-- Reply: the groups' position if that is far enough, 'yours', or the id of the turn to wait for.
local function note(state)
  redis.call('XADD', KEYS[1], 'MAXLEN', 1, '*', 'turn', state)
  redis.call('PEXPIRE', KEYS[1], 10000)
end

if #ARGV == 0 then return note('free') end

local position = lowest_position(redis.call('HMGET', KEYS[2], unpack(ARGV, 3)))
if position >= tonumber(ARGV[1]) then return position end

local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
if last and last[2][2] == 'taken' then
  local age_ms = now_ms() - tonumber(string.match(last[1], '^%d+'))
  if math.abs(age_ms) < tonumber(ARGV[2]) then return last[1] end
end
note('taken')
return 'yours'
