-- Lists. Items are added at the back and taken from the front, so their row ids give their order.
--
-- From statements.lua: commands, data_types, execute, new_batch, note_cached, query, text

do
  local is_empty = {} -- by key. A client's mail mostly is.
  local inserts = new_batch('INSERT INTO lists (key, value) VALUES %s', '(?, ?)', ', ')

  local function flush()
    inserts:run()
  end

  local function forget(key)
    flush()
    is_empty[key] = nil
  end

  local function forget_all()
    is_empty = {}
    inserts:discard()
  end

  table.insert(data_types, {name = 'lists', flush = flush, flush_all = flush, forget = forget, forget_all = forget_all})

  local function first_items(key, count)
    if is_empty[key] then return {} end
    flush()
    local items = query('SELECT value FROM lists WHERE key = ? ORDER BY position LIMIT ?', key, count)
    if not items[1] then
      is_empty[key] = true
      note_cached(#key)
    end
    return items
  end

  local function remove_first(key, count)
    flush()
    execute('DELETE FROM lists WHERE position IN (SELECT position FROM lists WHERE key = ? ORDER BY position LIMIT ?)', key, count)
  end

  function commands.RPUSH(key, value)
    value, is_empty[key] = text(value), nil
    inserts:add(#value, key, value)
  end

  function commands.LRANGE(key, start, stop)
    assert(start == 0 and stop >= 0, 'LRANGE takes only the first items here')
    return first_items(key, stop + 1)
  end

  function commands.LTRIM(key, start, stop)
    assert(start >= 0 and stop == -1, 'LTRIM removes only the first items here')
    remove_first(key, start)
  end

  function commands.LPOP(key, count)
    local items = first_items(key, count or 1)
    if not items[1] then return false end
    remove_first(key, #items)
    return count and items or items[1]
  end
end
