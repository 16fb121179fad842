-- Put in front of every script, without the functions that it does not use. `Store` says what each transition means.
--
-- KEYS[1] is "flarestep:{namespace}:". It routes the call, and every key starts with it:
--
--   meta                     hash    format, sequence, retired_epoch, swept_at, cell_version
--                                    and turn:RANKWORKFLOW -> the turns of the workflow and of its plain lane
--   cursors                  hash    schedule key -> position
--   workflows                hash    workflow -> how many runs it has
--   due:WORKFLOW             sorted  places of the plain lane, by due time
--   lane:LANE\nWORKFLOW      sorted  places of another lane, by due time
--   lanes                    hash    LANE\nWORKFLOW -> its entry among the ready, or '' if it is dormant
--   lanes:WORKFLOW           sorted  lanes, by their earliest due time
--   dormant:WORKFLOW         sorted  the same, of those that have no turn yet
--   ready:WORKFLOW           sorted  "RANK TURN DUE SEQUENCE LANE", in byte order
--   state:STATE:WORKFLOW     sorted  places, in byte order
--   trouble:STATE:WORKFLOW   sorted  places of the runs that have a cause, with `troubled_at` for their time
--   cause:STATE:CAUSE\nWORKFLOW      the same, for one cause
--   causes:STATE:WORKFLOW    sorted  causes, by minus the number of their runs
--   tag:NAME=VALUE           sorted  places, in byte order
--   endings:SLOT             hash    STATE WORKFLOW -> how many runs ended in that slot of time; it expires
--   blocked:WORKFLOW         sorted  "BUILDS PLACE", in byte order, for runs that those builds have failed to move
--   expiry                   sorted  places of finished runs, by when they may be pruned
--   ended:STATE              sorted  places of runs that ended under format 1, by when
--   pruned                   set     ids of runs whose blobs are still to be deleted
--   workers:WORKFLOW         sorted  workers, by the time until which they serve it
--   retentions               hash    workflow -> the retention that its latest worker gave
--   run:ID                   hash    the run
--   envelope:ID              string
--   steps:ID                 hash    step key -> row
--   events:ID                hash    the ids that the run has had, and the data and the ids of unconsumed events
--   taken:ID                 list    the fields of consumed events' ids, oldest first
--   starts:ID                hash    the field of an event's id -> LANE\nENVELOPE, which it starts if it is left unread
--   buffered:ID              hash    event type -> "first,last", the numbers of its unconsumed events
--   awaited:ID               set     the event types that wake a parked run
--
-- The keys of cells are listed in cells/prelude.lua.
--
-- User text comes last in a key or a field, or carries its length, so none can pass for another. A place is a run's
-- creation time, sequence number and id, the numbers padded so that byte order is creation order.
--
-- An absent value is '', and optional text that is present starts with '='. A failed script is not rolled back, so
-- nothing after a script's first write may fail. Redis refuses for lack of memory before a script with flags starts.

local call, prefix = redis.call, KEYS[1]
local meta = prefix .. 'meta'

-- Format 2 only adds keys and fields, so the first write migrates a store by raising its number. From then on the
-- scripts of format 1 refuse it, as these do a later one.
local stored_format = call('HGET', meta, 'format')
if stored_format ~= FORMAT then
  if stored_format and stored_format ~= '1' then
    return redis.error_reply('FORMAT ' .. stored_format)
  elseif WRITES then
    call('HSET', meta, 'format', FORMAT)
  end
end

local GO, PAUSE, END, LOST = 0, 1, 2, 3
local WORK, BLOCKED, CANCELLING, DONE = '', '!', '=cancel', '2'
local TIME_DIGITS, ORDER_DIGITS = 15, 28

local now = tonumber(ARGV[1]) -- given only by a store with a clock of its own
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local sender, arguments_read = ARGV[2], 2
local function argument()
  arguments_read = arguments_read + 1
  return ARGV[arguments_read]
end

-- A count, then that many values.
local function list_argument()
  local values = {}
  for index = 1, tonumber(argument()) do
    values[index] = argument()
  end
  return values
end

-- Left to themselves, Lua and Redis write large numbers with an exponent. '%.0f' is slow, and '%d' may have 32 bits.
local function digits(number)
  if not number or number == 0 then
    return number and '0' or ''
  elseif number < 1e6 or number >= 2e15 then
    return string.format('%.0f', number)
  end
  return string.format('%d%06d', (number - number % 1e6) / 1e6, number % 1e6)
end

local now_digits = digits(now)

local topics = {}
local function announce(topic)
  if topics[#topics] ~= topic then
    topics[#topics + 1] = topic
  end
end

local function reply(result)
  local announced = topics[1] ~= nil and table.concat(topics, '\n')
  if announced then
    -- A hint that an ACL forbids must not fail a transition that has been made.
    redis.pcall('PUBLISH', prefix .. 'topics', sender .. '\n' .. announced)
  end
  return { now, announced, result or false }
end

local function is_finished(state)
  return state == 'complete' or state == 'failed' or state == 'cancelled'
end

local function id_at(place)
  return string.sub(place, ORDER_DIGITS + 1)
end

local function sequence_at(place)
  return tonumber(place:sub(TIME_DIGITS + 1, ORDER_DIGITS))
end

local function is_older(place, other)
  -- As numbers, because Lua compares strings by the server's locale.
  local time, other_time = tonumber(place:sub(1, TIME_DIGITS)), tonumber(other:sub(1, TIME_DIGITS))
  if time ~= other_time then
    return time < other_time
  end
  return sequence_at(place) < sequence_at(other)
end

local function is_longer_due(run, other)
  return run.due < other.due or run.due == other.due and is_older(run.place, other.place)
end

local function state_key(state, workflow)
  return prefix .. 'state:' .. state .. ':' .. workflow
end

local function due_key(workflow, lane)
  return lane and prefix .. 'lane:' .. lane .. '\n' .. workflow or prefix .. 'due:' .. workflow
end

local function turns_of(workflow, rank)
  local turn, plain_turn = string.match(call('HGET', meta, 'turn:' .. rank .. workflow) or '0 0', '(%d+) (%d+)')
  return tonumber(turn), tonumber(plain_turn)
end

-- Brings a lane's listing up to date with its runs. `turn` is that of a lane that has just been served.
local function list_lane(workflow, lane, turn)
  local lanes, field = prefix .. 'lanes', lane .. '\n' .. workflow
  local ready, dormant = prefix .. 'ready:' .. workflow, prefix .. 'dormant:' .. workflow
  local entry, first = call('HGET', lanes, field), call('ZRANGE', due_key(workflow, lane), '0', '0', 'WITHSCORES')
  if entry == '' then
    call('ZREM', dormant, lane)
  elseif entry then
    call('ZREM', ready, entry)
    turn = turn or tonumber(entry:match(' (%d+)'))
  end
  if not first[1] then
    call('HDEL', lanes, field)
    call('ZREM', lanes .. ':' .. workflow, lane)
    return
  end
  local due, rank = tonumber(first[2]), lane:sub(1, #PLAIN_RANK)
  if due <= now then
    turn = turn or math.max(turns_of(workflow, rank) - 1, 0)
    entry = string.format('%s %015.0f %015.0f %013.0f ', rank, turn, math.max(due, 0), sequence_at(first[1])) .. lane
    call('ZADD', ready, '0', entry)
  else
    entry = ''
    call('ZADD', dormant, first[2], lane)
  end
  call('HSET', lanes, field, entry)
  call('ZADD', lanes .. ':' .. workflow, first[2], lane)
end

-- The one way to change when a run is due, in digits or '' for never, so that its lane follows.
local function index_due(run, due)
  if due ~= '' then
    call('ZADD', due_key(run.workflow, run.lane), due, run.place)
  elseif run.due then
    call('ZREM', due_key(run.workflow, run.lane), run.place)
  end
  if run.lane then
    list_lane(run.workflow, run.lane, run.turn)
  end
end

local function find(id)
  local key = prefix .. 'run:' .. id
  local fields = call('HMGET', key, 'state', 'epoch', 'ending', 'pausing', 'recoveries', 'workflow', 'place', 'due',
    'builds', 'has_starts', 'lane', 'parent', 'cause', 'troubled_at')
  return fields[1] and {
    id = id,
    key = key,
    state = fields[1],
    epoch = fields[2],
    ending = fields[3],
    pausing = fields[4],
    recoveries = tonumber(fields[5]) or 0,
    workflow = fields[6],
    place = fields[7],
    due = tonumber(fields[8]),
    builds = fields[9],
    has_starts = fields[10],
    lane = fields[11] ~= '' and fields[11],
    parent = fields[12],
    cause = fields[13],
    troubled_at = fields[14],
  }
end

-- Reads a lease from the arguments. Returns its signal and, unless it is lost, the run.
local function hold()
  local run = find(argument())
  local epoch = argument()
  if not run or run.state ~= 'running' or run.epoch ~= epoch then
    return LOST
  end
  return run.ending and END or run.pausing and PAUSE or GO, run
end

local function trouble_key(state, workflow, cause)
  return prefix .. (cause and 'cause:' .. state .. ':' .. cause .. '\n' or 'trouble:' .. state .. ':') .. workflow
end

local function place_in_trouble(place, troubled_at)
  return string.rep('0', TIME_DIGITS - #troubled_at) .. troubled_at .. place:sub(TIME_DIGITS + 1)
end

local function is_troubled(state)
  return state == 'waiting' or state == 'blocked' or state == 'failed'
end

-- Adds a run that has a cause to the indexes of trouble, or with a `change` of -1 takes it out.
local function index_trouble(run, state, change)
  if not is_troubled(state) then
    return
  end
  local place, causes = place_in_trouble(run.place, run.troubled_at), prefix .. 'causes:' .. state .. ':' .. run.workflow
  for _, key in ipairs({ trouble_key(state, run.workflow), trouble_key(state, run.workflow, run.cause) }) do
    if change == 1 then
      call('ZADD', key, '0', place)
    else
      call('ZREM', key, place)
    end
  end
  if tonumber(call('ZINCRBY', causes, -change, run.cause)) == 0 then
    call('ZREM', causes, run.cause)
  end
end

-- Only a running run may be given a cause, since `move` is what adds it to the indexes.
local function set_cause(run, cause)
  if run.cause then
    index_trouble(run, run.state, -1)
  end
  if cause then
    call('HSET', run.key, 'cause', cause, 'troubled_at', now_digits)
  elseif run.cause then
    call('HDEL', run.key, 'cause', 'troubled_at')
  end
  run.cause, run.troubled_at = cause, now_digits
end

-- `tags` has one on each line.
local function index_tags(tags, place, is_added)
  for tag in string.gmatch(tags, '[^\n]+') do
    if is_added then
      call('ZADD', prefix .. 'tag:' .. tag, '0', place)
    else
      call('ZREM', prefix .. 'tag:' .. tag, place)
    end
  end
end

-- The one way to change a run's state, so that the indexes follow. Further arguments are fields and their values.
local function move(run, state, due, ...)
  if state ~= run.state then
    call('ZREM', state_key(run.state, run.workflow), run.place)
    call('ZADD', state_key(state, run.workflow), '0', run.place)
    if run.cause then
      index_trouble(run, run.state, -1)
      index_trouble(run, state, 1)
    end
  end
  local due_digits = digits(due)
  index_due(run, due_digits)
  if run.builds and run.state == 'blocked' then
    call('ZREM', prefix .. 'blocked:' .. run.workflow, run.builds .. ' ' .. run.place)
  end
  if run.epoch and run.state ~= 'running' then
    call('UNLINK', prefix .. 'awaited:' .. run.id)
  end
  call('HSET', run.key, 'state', state, 'due', due_digits, 'updated_at', now_digits, ...)
  run.state, run.due = state, due
end

local function queue(run)
  local due = math.max(now, tonumber(call('HGET', run.key, 'start_at')) or 0)
  move(run, due > now and 'scheduled' or 'queued', due, 'holds', '')
  announce(WORK)
end

local function forget_expiry(run)
  call('ZREM', prefix .. 'expiry', run.place)
  call('ZREM', prefix .. 'ended:' .. run.state, run.place)
end

local function reopen(run)
  forget_expiry(run)
  set_cause(run, false)
  queue(run)
  call('HDEL', run.key, 'recoveries', 'ending', 'error', 'output', 'builds')
end

local retired_epoch = nil
local function lease(run, lease_end)
  retired_epoch = retired_epoch or tonumber(call('HGET', meta, 'retired_epoch')) or 0
  -- The time keeps an epoch from recurring even after the server has lost writes.
  local epoch = math.max((tonumber(run.epoch) or retired_epoch) + 1, now)
  local recoveries = run.recoveries + (run.state == 'running' and 1 or 0)
  move(run, 'running', lease_end, 'holds', '', 'epoch', digits(epoch), 'recoveries', digits(recoveries))
  if run.ending then
    call('HDEL', run.key, 'ending_unseen')
  end
  local steps, key = {}, prefix .. 'steps:' .. run.id
  if run.epoch then
    steps = call('HLEN', key) >= LONG_HISTORY_ROWS and tonumber(run.epoch) or call('HGETALL', key)
  end
  local envelope = call('GET', prefix .. 'envelope:' .. run.id)
  return { run.id, epoch, envelope, steps, recoveries, run.ending, run.pausing }
end

local function delete_history(id)
  call('UNLINK', prefix .. 'steps:' .. id, prefix .. 'events:' .. id, prefix .. 'buffered:' .. id,
    prefix .. 'taken:' .. id, prefix .. 'starts:' .. id)
end

-- Reads a list of new runs from the arguments.
local function create_runs()
  local created = {}
  for index = 1, tonumber(argument()) do
    local id, workflow, envelope, start_at, parent = argument(), argument(), argument(), argument(), argument()
    local starter, lane, labels, tags, key = argument(), argument(), argument(), argument(), prefix .. 'run:' .. id
    created[index] = 1 - call('EXISTS', key)
    if created[index] == 1 then
      local place = string.rep('0', TIME_DIGITS - #now_digits) .. now_digits
        .. string.format('%013.0f', call('HINCRBY', meta, 'sequence', '1')) .. id
      local state, due = 'queued', now_digits
      if (tonumber(start_at) or 0) > now then
        state, due = 'scheduled', start_at
      end
      call('HSET', key, 'state', state, 'workflow', workflow, 'place', place, 'due', due,
        'updated_at', now_digits, 'start_at', start_at, 'parent', parent)
      if starter ~= '' then
        call('HSET', key, 'starter', starter)
      end
      if lane ~= '' then
        call('HSET', key, 'lane', lane)
      end
      if labels ~= '' then
        call('HSET', key, 'labels', labels, 'tags', tags)
        index_tags(tags, place, true)
      end
      call('SET', prefix .. 'envelope:' .. id, envelope)
      index_due({ workflow = workflow, lane = lane ~= '' and lane, place = place }, due)
      call('ZADD', state_key(state, workflow), '0', place)
      call('HINCRBY', prefix .. 'workflows', workflow, '1')
      announce(WORK)
    end
  end
  return created
end

-- `marks` are what the step says of its run for good: that it has an effect, an undoable step, or was undone.
local function write_step(run, key, row, marks)
  call('HSET', prefix .. 'steps:' .. run.id, key, row)
  for mark in string.gmatch(marks, '%S+') do
    call('HSET', run.key, mark, '1')
  end
  if run.recoveries > 0 and row:sub(1, 1) == DONE then
    call('HDEL', run.key, 'recoveries')
  end
end

-- The numbers of the first and the last unconsumed event of a type.
local function buffered_range(id, event_type)
  local first, last = string.match(call('HGET', prefix .. 'buffered:' .. id, event_type) or '1,0', '(-?%d+),(-?%d+)')
  return tonumber(first), tonumber(last)
end

local function id_field(event_type, event_id)
  return 'id:' .. #event_type .. ':' .. event_type .. event_id
end

local function event_field(number, event_type)
  return 'data:' .. digits(number) .. ':' .. event_type
end

local function label_field(number, event_type)
  return 'of:' .. digits(number) .. ':' .. event_type
end

-- Each type with the ids of its first unconsumed events.
local function unread_events(id, with_reserved)
  local unread = {}
  for _, event_type in ipairs(call('HKEYS', prefix .. 'buffered:' .. id)) do
    if with_reserved or event_type:sub(1, 1) ~= '@' then
      local fields, first, last = {}, buffered_range(id, event_type)
      for number = first, math.min(last, first + MAX_UNREAD_EVENTS - 1) do
        fields[#fields + 1] = label_field(number, event_type)
      end
      unread[#unread + 1] = { event_type, call('HMGET', prefix .. 'events:' .. id, unpack(fields)) }
    end
  end
  return unread
end

local function buffer_event(run, event_type, data, event_id)
  local first, last = buffered_range(run.id, event_type)
  call('HSET', prefix .. 'events:' .. run.id, event_field(last + 1, event_type), digits(now) .. ',' .. data,
    label_field(last + 1, event_type), event_id or '')
  call('HSET', prefix .. 'buffered:' .. run.id, event_type, digits(first) .. ',' .. digits(last + 1))
  if run.state == 'running' then
    announce(run.id)
  elseif call('SISMEMBER', prefix .. 'awaited:' .. run.id, event_type) == 1 then
    queue(run)
  end
end

-- Reads an event and its run from the arguments.
local function post_event()
  local run, event_type, event_id, data = find(argument()), argument(), argument(), argument()
  if not run then
    return 'missing'
  end
  local events, seen = prefix .. 'events:' .. run.id, id_field(event_type, event_id)
  if call('HEXISTS', events, seen) == 1 then
    return 'ok'
  elseif is_finished(run.state) then
    return 'ended'
  end
  call('HSET', events, seen, '')
  buffer_event(run, event_type, data, event_id)
  return 'ok'
end

local function find_parent(run)
  return run.parent ~= '' and find(run.parent:sub(2))
end

local function end_run(run, state, output, failure, retention, event_type_for_parent, cause)
  set_cause(run, state == 'failed' and (cause ~= '' and cause or UNKNOWN_CAUSE))
  move(run, state, nil, 'holds', '', 'output', output, 'error', failure)
  local endings = prefix .. 'endings:' .. digits(now - now % SLOT_MILLIS)
  if call('HINCRBY', endings, state .. ' ' .. run.workflow, '1') == 1 then
    call('PEXPIRE', endings, digits(ENDINGS_MILLIS + 2 * SLOT_MILLIS))
  end
  if run.pausing or run.ending or run.builds then
    call('HDEL', run.key, 'pausing', 'ending_unseen', 'builds')
  end
  call('ZADD', prefix .. 'expiry', digits(now + retention), run.place)
  announce(run.id)
  local watchers = call('SMEMBERS', prefix .. 'watchers:' .. run.id)
  for _, alarm in ipairs(watchers) do
    call('ZADD', prefix .. 'alarms', digits(now), alarm)
  end
  if watchers[1] then
    call('UNLINK', prefix .. 'watchers:' .. run.id)
    announce(ALARM .. digits(now))
  end
  local parent = find_parent(run)
  if parent and not is_finished(parent.state) then
    buffer_event(parent, event_type_for_parent, '')
  end
end

local function describe(id, with_output)
  local key = prefix .. 'run:' .. id
  local row = call('HMGET', key, 'place', 'workflow', 'state', 'updated_at', 'due', 'error', 'holds', 'skipped',
    'labels', 'cause', 'troubled_at')
  if not row[1] then
    return false
  end
  row[1] = tonumber(row[1]:sub(1, TIME_DIGITS))
  if not row[10] and (row[3] == 'failed' or row[3] == 'blocked') then -- under format 1, which had no index of trouble
    row[10], row[11] = UNKNOWN_CAUSE, digits(row[1])
  end
  row[12], row[13] = with_output and call('HGET', key, 'output'), id
  return row
end
