#!lua flags=allow-oom
-- Add a consumer, and its webhook or notifier if it has one, within the limits. The reply names what prevented it.
-- KEYS: consumers, webhooks. ARGV: consumer, progress, most consumers; then webhook, record, most webhooks.
local is_new = redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0
if is_new and redis.call('HLEN', KEYS[1]) >= tonumber(ARGV[3]) then return 'consumers' end
if ARGV[4] then
  local stored = redis.call('HGET', KEYS[2], ARGV[4])
  if stored then return stored ~= ARGV[5] and 'taken' end -- they are equal if this call was sent twice
  if redis.call('HLEN', KEYS[2]) >= tonumber(ARGV[6]) then return 'webhooks' end
  redis.call('HSET', KEYS[2], ARGV[4], ARGV[5])
end
if is_new or ARGV[4] then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
