-- The commands for any key, and the `redis` table that the scripts see.
--
-- From statements.lua: cached_bytes, commands, data_types, execute, query, text

local MOST_CACHED_BYTES = 4 * 2 ^ 20

collectgarbage('incremental', 300) -- a script makes all its functions afresh at each run

local now_microseconds
local published = {} -- channels, each followed by its message

function commands.EXISTS(key)
  local tests = {}
  for i, data_type in ipairs(data_types) do
    data_type.flush(key)
    tests[i] = 'EXISTS (SELECT 1 FROM ' .. data_type.name .. ' WHERE key = wanted)'
  end
  return query('SELECT ' .. table.concat(tests, ' OR ') .. ' FROM (SELECT ? AS wanted)', key)[1]
end

local function delete(key)
  if execute('DELETE FROM chunks WHERE key = ?', key) == 1 then
    return execute('DELETE FROM uploads WHERE key = ?', key)
  end
  for _, data_type in ipairs(data_types) do
    data_type.forget(key)
    execute('DELETE FROM ' .. data_type.name .. ' WHERE key = ?', key)
  end
end

function commands.DEL(...)
  for _, key in ipairs({...}) do delete(key) end
end

commands.UNLINK = commands.DEL

-- Only chunks expire.
function commands.PERSIST(key)
  return execute('DELETE FROM uploads WHERE key = ?', key)
end

function commands.TIME()
  return {tostring(now_microseconds // 1000000), tostring(now_microseconds % 1000000)}
end

function commands.SPUBLISH(channel, message)
  published[#published + 1], published[#published + 2] = channel, message
end

local function flush()
  for _, data_type in ipairs(data_types) do data_type.flush_all() end
end

local function forget_cache()
  for _, data_type in ipairs(data_types) do data_type.forget_all() end
  cached_bytes = 0
end

local function call(name, ...)
  if cached_bytes > MOST_CACHED_BYTES then
    flush()
    forget_cache()
  end
  return (commands[name] or error('there is no command ' .. name))(...)
end

redis = {call = call, pcall = call, has_no_previews = true}

-- What `interpreter.py` calls
local interface = {}

function interface.run(script, microseconds, key, ...)
  now_microseconds, KEYS, ARGV = microseconds, {key}, {...}
  local reply = script()
  ARGV = nil
  return reply
end

function interface.finish(clock)
  local messages = published
  published = {}
  commands.HSET('clock', '', clock)
  flush()
  return messages[1] and messages
end

function interface.forget()
  published = {}
  forget_cache()
end

return interface
