-- The calls that move no data: closing, resizing, counting, and the ends of loans.
--
-- From calls.lua: fail, find, finish, first, has_time, is_stale, save, spend, statistics, succeed,
--   succeed_unless, tell, unfinished, upgrade, wake_everyone

local function define_control(rare)
  -- Do a slice of what a close has left to do.
  function rare.go_on_closing()
    while S.cancelled and S.writers > 0 and has_time() do fail(first('writers'), 'cancelled') end
    if S.unswept_keys then S.unswept_keys = kind.drop_incomplete(S.unswept_keys) end
    while S.unswept_readers and has_time() do
      local from = string.format('(%d', S.unswept_readers)
      local name = R('ZRANGE', BASE .. 'readers', from, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
      local read = name and find(name)
      S.unswept_readers = read and read.order
      spend(1)
      if read then kind.review_on_close(read) end
    end
  end

  function ops.statistics(call)
    if is_stale then tell(call, 'again', '') else succeed(call, statistics(me)) end
  end

  function ops.close(call)
    if not call.cursor then wake_everyone() end
    if not S.closed and kind.review_on_close then S.unswept_readers = 0 end
    if call.cancel and not S.cancelled and kind.drop_incomplete then S.unswept_keys = '0' end
    S.closed, S.cancelled, S.reason = true, S.cancelled or call.cancel or false, S.reason or call.reason or false
    rare.go_on_closing()
    kind.settle()
    succeed_unless(call, unfinished and '')
  end

  function ops.resize(call)
    upgrade(2)
    S.capacity, S.resized = call.capacity or nil, true
    if kind.resized then kind.resized() end
    succeed(call)
  end

  function ops.begin_writer(call)
    if S.writers_expected and S.writers_expected ~= call.of then
      return fail(call, 'count', S.writers_expected)
    end
    upgrade(2)
    S.writers_expected = call.of
    succeed(call)
  end

  function ops.finish_writer(call)
    if not S.closed then R('SADD', BASE .. 'finished', call.writer or call.name) end
    if R('SCARD', BASE .. 'finished') < S.writers_expected then return succeed(call) end
    ops.close(call)
  end

  -- Cut a queue's entry wherever a row that is named follows one that is not, or the reverse.
  local function runs_of(entry, is_named)
    local runs = {entry}
    for position = entry[1] + 1, entry[1] + entry[2][1] - 1 do
      if is_named[position] ~= is_named[position - 1] then
        table.insert(runs, kind.cut(runs[#runs], position - runs[#runs][1]))
      end
    end
    return runs
  end

  -- Take the elements at these positions out of a grant, and return them as a grant of their own.
  function rare.part_of(read, positions)
    if #positions == read.rows then return read end
    local is_named, held, rest = {}, {}, {}
    for _, position in ipairs(positions) do is_named[position] = true end
    for _, entry in ipairs(read.held) do
      for _, run in ipairs(kind.cut and runs_of(entry, is_named) or {entry}) do
        table.insert(is_named[run[1]] and held or rest, run)
      end
    end
    read.held, read.rows = rest, read.rows - #positions
    save(read)
    return setmetatable({name = 'part', held = held, rows = #positions}, {__index = read})
  end

  -- Return the grant that a call names, if this client still holds it.
  local function target_of(call)
    return find(string.format('%s:%d', me, call.target))
  end

  -- A borrower that `isolates` says how far a marked element has come: see `most_attempts`.
  function ops.set_phase(call)
    local held = target_of(call)
    if held then
      held.phase = call.phase
      save(held)
    end
    succeed(call)
  end

  -- Acknowledge a grant, and answer whether it had gone back already.
  function ops.confirm(call)
    local held = target_of(call)
    if held then finish(held, true) end
    succeed(call, not held)
  end
end
