#!lua flags=allow-oom
-- Note that rows are behind, or that one has caught up.
-- KEYS: dirty, changes.
-- ARGV: 'changed' or 'lost', then entity, first position and latest mark of each row;
-- or 'written', entity, the first position that Notion lacks now, and the mark that was written.
if ARGV[1] ~= 'written' then
  for at = 2, #ARGV, 3 do
    redis.call('ZADD', KEYS[1], 'LT', ARGV[at + 1], ARGV[at])
    redis.call(ARGV[1] == 'changed' and 'HSET' or 'HSETNX', KEYS[2], ARGV[at], ARGV[at + 2])
  end
  return 1
end
local latest = redis.call('HGET', KEYS[2], ARGV[2])
if latest and latest ~= ARGV[4] then -- it changed again meanwhile
  redis.call('ZADD', KEYS[1], ARGV[3], ARGV[2])
else
  redis.call('ZREM', KEYS[1], ARGV[2])
  redis.call('HDEL', KEYS[2], ARGV[2])
end
return 1
