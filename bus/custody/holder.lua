-- Runs before each script that only the holder of the custody lock may run. KEYS[1]: lock. ARGV[1]: holder.
if redis.call('HGET', KEYS[1], 'holder') ~= ARGV[1] then return redis.error_reply('ERR custody lock lost') end
