-- Writes to a queue with delays, expiry, keys, priorities or overflow. They go entry by entry.
--
-- An entry says when it was first due if its queue has a ttl, priorities, or has ever had a delay.
--
-- From calls.lua: refer, save, spend, succeed, upgrade, wait
-- From counted.lua: serve_readers, ungathered
-- From rows.lua: ROWS, claim_key, cut, drop, number, place, pop, put_entry
-- From queue.lua: room, staged_rows
-- From remembered.lua: is_remembered, remember

local function define_options()
  local function entries_of(write)
    local entries, index = {}, 0
    for i, piece in ipairs(write.pieces) do
      if type(piece) == 'string' then piece = unpack_(piece) end
      entries[i] = {
        index, piece, false, false, false,
        write.keys and write.keys[i] or false, write.priorities and write.priorities[i] or false,
      }
      index = index + piece[1]
    end
    write.pieces, write.keys, write.priorities = nil
    return entries
  end

  -- Free the entries whose keys are taken. Return the others, and how many were freed.
  local function without_repeats(entries)
    if not S.unique_by then return entries, 0 end
    local kept, seen = {}, {}
    for _, entry in ipairs(entries) do
      local key = entry[6]
      if seen[key] or R('HEXISTS', BASE .. 'claimed', key) == 1 or is_remembered(key) then
        refer(entry[2], -1)
      else
        kept[#kept + 1], seen[key] = entry, true
      end
    end
    return kept, #entries - #kept
  end

  local function count_refused(rows)
    if rows > 0 then S.total_in, S.dropped = S.total_in + rows, (S.dropped or 0) + rows end
  end

  function kind.accept(entries, delay)
    for _, entry in ipairs(entries) do
      entry[3], entry[4], entry[5] = false, false, S.is_dated and now + (delay or 0) or false
      claim_key(entry)
      remember(entry[6])
      place(number(entry), delay)
    end
    spend(#entries / 4)
  end

  -- Return a function that gives the entries of the next so many rows.
  local function in_turn(entries)
    local next_index = 1
    return function(rows)
      local taken = {}
      while rows > 0 do
        local entry = entries[next_index]
        if entry[2][1] > rows then entries[next_index] = cut(entry, rows) else next_index = next_index + 1 end
        taken[#taken + 1], rows = entry, rows - entry[2][1]
      end
      return taken
    end
  end

  -- A batch's last rows push out its first ones, unless those are delayed.
  local function accept_or_drop(entries, rows, delay)
    local next_rows = in_turn(entries)
    while rows > 0 and room() > 0 do
      local fitting = math.min(rows, room())
      kind.accept(next_rows(fitting), delay)
      rows = rows - fitting
      serve_readers()
    end
    local replaced = S.overflow == 'drop_oldest' and math.min(rows, ungathered()) or 0
    for _, entry in ipairs((pop(ROWS, replaced))) do drop(entry) end
    S.size = S.size - replaced
    if delay then kind.accept(next_rows(replaced), delay) end
    for _, entry in ipairs(next_rows(rows - replaced)) do refer(entry[2], -1) end
    count_refused(rows - replaced)
    if not delay then kind.accept(next_rows(replaced)) end
  end

  function kind.admit(entries, rows, delay)
    if S.overflow then accept_or_drop(entries, rows, delay) else kind.accept(entries, delay) end
  end

  -- Cut a write of `some` down to the entries that fit, or else to its first row.
  local function keep_what_fits(write, entries, free)
    local kept = free > 0 and free or entries[1][1] == 0 and 1 or 0
    write.rows = entries[kept + 1] and entries[kept + 1][1] or write.rows
    while entries[kept + 1] do refer(table.remove(entries)[2], -1) end
  end

  function kind.enqueue_entries(write, free)
    local entries, repeats = entries_of(write), 0
    if kind.is_paused then
      free = 0
    else
      entries, repeats = without_repeats(entries)
      if S.overflow and S.writers == 0 then free = math.huge end
    end
    free = math.max(0, free)
    if write.some and #entries > free then
      keep_what_fits(write, entries, free)
      repeats = write.rows - #entries
    end
    if write.rows - repeats <= free then
      count_refused(repeats)
      kind.admit(entries, write.rows - repeats, write.delay)
      return succeed(write, write.some and write.rows)
    end
    for _, entry in ipairs(entries) do put_entry(BASE .. 'staged:' .. write.name, entry) end
    write.enqueued, write.repeats = 0, repeats
    write.has_come_first = S.writers == 0 and not kind.is_paused
    wait(write, 'writers')
    if write.over_capacity then -- it waits only for the pause, so it goes before those that lack room
      R('ZADD', BASE .. 'writers', write.order - 2 ^ 50, write.name)
    end
    -- Even one that may not wait goes in over the capacity, if the queue `is_deadlocked`.
    if write.now and staged_rows(write) <= (S.capacity or 0) then kind.settle() end
  end

  -- The writes before this one may have brought its keys, and then it needs less room.
  function kind.come_first(write)
    local staged = BASE .. 'staged:' .. write.name
    local entries, repeats = without_repeats((pop(staged, staged_rows(write))))
    for _, entry in ipairs(entries) do put_entry(staged, entry) end
    spend((#entries + repeats) / 4)
    write.repeats, write.has_come_first = write.repeats + repeats, true
    save(write)
  end

  function kind.admit_staged(write, entries, rows)
    local last = entries[#entries]
    local passed = rows == staged_rows(write) and write.rows or last[1] + last[2][1]
    local earlier_repeats = passed - write.enqueued - rows
    local kept, repeats = without_repeats(entries)
    write.enqueued, write.repeats = passed, (write.repeats or 0) - earlier_repeats
    count_refused(earlier_repeats + repeats)
    kind.admit(kept, rows - repeats, write.delay)
  end
end

if S.is_dated or S.unique_by or S.overflow then define_options() end

function kind.begin_dating()
  if not kind.accept then define_options() end
  upgrade(3)
  S.is_dated = true
end
