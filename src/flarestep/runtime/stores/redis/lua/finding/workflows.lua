return reply(call('HKEYS', prefix .. 'workflows'))
