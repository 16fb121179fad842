-- Counts down to a cursor, from which the next call goes on.
local search, picked, reached = search_argument(), {}, nil
local ranges = choose_ranges(search)
for _, range in ipairs(ranges) do
  if not range.exact then
    reached = newer_of(reached, scan(search, range, #ranges, math.huge, function(...)
      picked[#picked + 1] = { ... }
    end))
  end
end
search.oldest = reached and reached:sub(1, ORDER_DIGITS) or search.oldest

local rows, by_name = {}, {}
local function add(workflow, state, runs)
  local name = state .. ' ' .. workflow
  if not by_name[name] then
    by_name[name] = { workflow, state, 0 }
    rows[#rows + 1] = by_name[name]
  end
  by_name[name][3] = by_name[name][3] + runs
end
for _, range in ipairs(ranges) do
  if range.exact then
    add(range.workflow, range.state, size_of(range, search))
  end
end
for _, run in ipairs(picked) do
  if not reached or not is_older(run[1], reached) then
    add(run[2], run[3], 1)
  end
end
return reply({ rows, cursor_at(reached) })
