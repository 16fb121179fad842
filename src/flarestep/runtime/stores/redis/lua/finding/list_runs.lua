local search, places, reached = search_argument(), {}, nil
local wanted = search.limit + 1 -- one more than a page tells whether there is another

local function keep_newest()
  table.sort(places, function(place, other)
    return is_older(other, place)
  end)
  for index = #places, wanted + 1, -1 do
    places[index] = nil
  end
end

local ranges = choose_ranges(search)
for _, range in ipairs(ranges) do
  local had = #places
  reached = newer_of(reached, scan(search, range, #ranges, wanted, function(place)
    places[#places + 1] = place
  end))
  if #places > had then
    keep_newest()
    search.oldest = places[wanted] and places[wanted]:sub(1, ORDER_DIGITS) or search.oldest -- nothing older can count
  end
end

local rows = {}
for index, place in ipairs(places) do
  if reached and is_older(place, reached) then
    break
  elseif index == wanted then
    reached = places[search.limit]
    break
  end
  rows[index] = describe(id_at(place), false)
end
return reply({ rows, cursor_at(reached) })
