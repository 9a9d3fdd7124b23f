-- Hashes. The cache has a hash's `values` by field, with false for one that is known to be absent.
--
-- From statements.lua: commands, new_data_type, note_cached, query, size_of_row, text

do
  local hash_at, change, flush = new_data_type('hashes', 'field', 'value', function()
    return {values = {}, misses = 0, next_read_ahead = 2}
  end)

  -- What the cache has already is as new as the file's, or newer.
  local function learn(values, field, value)
    if values[field] == nil then
      values[field] = value
      note_cached(size_of_row(field, value))
    end
  end

  local function load(key, values, fields)
    local places = string.rep('?, ', #fields - 1) .. '?'
    local cells = query('SELECT field, value FROM hashes WHERE key = ? AND field IN (' .. places .. ')', key, unpack(fields))
    for i = 1, #cells, 2 do learn(values, cells[i], cells[i + 1]) end
    for _, field in ipairs(fields) do learn(values, field, false) end
  end

  -- A client's calls are neighbours, and are mostly wanted in order. Other keys are not, so this
  -- happens ever more rarely.
  local function read_ahead(key, hash, field)
    hash.next_read_ahead = 2 * hash.misses
    local cells = query(
      'SELECT field, CASE WHEN length(value) < 4096 THEN value END FROM hashes WHERE key = ? AND field >= ? ORDER BY field LIMIT 64',
      key, field)
    for i = 1, 128, 2 do
      if cells[i + 1] then learn(hash.values, cells[i], cells[i + 1]) end
    end
  end

  local function get(key, field)
    local hash = hash_at(key)
    local values = hash.values
    if values[field] == nil then
      hash.misses = hash.misses + 1
      if hash.misses >= hash.next_read_ahead then read_ahead(key, hash, field) end
      if values[field] == nil then load(key, values, {field}) end
    end
    return values[field]
  end

  local function set(key, field, value)
    local values = hash_at(key).values
    if values[field] == value then return end
    values[field] = value
    change(key, field, value)
  end

  function commands.HGET(key, field)
    return get(key, text(field))
  end

  function commands.HEXISTS(key, field)
    return get(key, text(field)) and 1 or 0
  end

  function commands.HMGET(key, ...)
    local values, fields, found = hash_at(key).values, {...}, {}
    for i = 1, #fields do fields[i] = text(fields[i]) end
    for i, field in ipairs(fields) do
      if values[field] == nil then load(key, values, fields) end
      found[i] = values[field]
    end
    return found
  end

  function commands.HSET(key, field, value, ...)
    set(key, text(field), text(value))
    if ... then return commands.HSET(key, ...) end
  end

  function commands.HDEL(key, field, ...)
    set(key, text(field), false)
    if ... then return commands.HDEL(key, ...) end
  end

  function commands.HINCRBY(key, field, step)
    local sum = (get(key, text(field)) or 0) + step
    set(key, text(field), text(sum))
    return sum
  end

  function commands.HKEYS(key)
    flush(key)
    return query('SELECT field FROM hashes WHERE key = ? ORDER BY field', key)
  end

  function commands.HGETALL(key)
    flush(key)
    return query('SELECT field, value FROM hashes WHERE key = ? ORDER BY field', key)
  end

  -- The pattern is some plain text and a star. A cursor is '>' and the field to go on from.
  function commands.HSCAN(key, cursor, _, pattern, _, count)
    local prefix = assert(string.match(pattern, '^([^*?[\\]*)%*$'), 'HSCAN takes only a prefix here')
    local from = cursor == '0' and prefix or string.sub(cursor, 2)
    flush(key)
    local fields = query('SELECT field FROM hashes WHERE key = ? AND field >= ? ORDER BY field LIMIT ?', key, from, count + 1)
    local page = {}
    for i, field in ipairs(fields) do
      if string.sub(field, 1, #prefix) ~= prefix then break end
      if i > count then return {'>' .. field, page} end
      page[2 * i - 1], page[2 * i] = field, get(key, field)
    end
    return {'0', page}
  end
end
