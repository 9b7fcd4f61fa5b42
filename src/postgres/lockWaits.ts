import type { LockWaits, Run } from "../session/Wire.js"

const millisSince = (time: string): string => `extract(epoch FROM clock_timestamp() - ${time}) * 1000`

// Any user may read pg_locks and call pg_blocking_pids. Of another user's session, only the name is shown to all.
const WAITS = `WITH waits AS (
    SELECT pid, pg_catalog.pg_blocking_pids(pid) AS blockers
    FROM (SELECT DISTINCT pid FROM pg_catalog.pg_locks WHERE NOT granted LIMIT 1000) waiting)
  SELECT /* effect-connection-pool: who blocks whom? */ pid, array_to_string(blockers, ' '), application_name,
    host(client_addr), state, query, ${millisSince("state_change")}
  FROM (SELECT pid FROM waits UNION SELECT unnest(blockers) FROM waits) involved
    LEFT JOIN waits USING (pid) LEFT JOIN pg_catalog.pg_stat_activity USING (pid)`

export const readLockWaits = async (run: Run): Promise<LockWaits> => {
  const rows = await run({ text: WAITS })
  const sessions = rows.map(([pid, blockers, name, client, state, query, millis]) => ({
    pid: Number(pid),
    // The lock may have been granted between the two looks.
    waits: Boolean(blockers),
    blockedBy: blockers ? blockers.split(" ").map(Number) : [],
    site: undefined,
    // The server reports a transaction that was prepared for two-phase commit as process 0.
    applicationName: pid === "0" ? "a prepared transaction" : name || undefined,
    client: client ?? undefined,
    statement: (state && query) || undefined,
    idleMillis: state?.startsWith("idle") ? Number(millis) : undefined,
    runningMillis: state === "active" ? Number(millis) : undefined
  }))
  const isHidden = rows.some(([, , , , , query]) => query === "<insufficient privilege>")
  return { sessions, unseen: isHidden ? "what other users' sessions do, without GRANT pg_read_all_stats" : undefined }
}
