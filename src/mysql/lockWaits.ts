// MySQL and MariaDB show waits for rows and for tables in different places, each of which needs a privilege of its own.
import { isRejected, type LockWaits, type Run, type TextRow } from "../session/Wire.js"

const sessionsSql = (server: "mariadb" | "mysql"): string =>
  `SELECT /* effect-connection-pool: who blocks whom? */ ID, HOST, COMMAND, STATE, LEFT(INFO, 2000),
    ${server === "mariadb" ? "TIME_MS" : "TIME * 1000"} FROM information_schema.PROCESSLIST`

// Each of these gives the ids of a waiter and of its blocker. The lock of an uncommitted INSERT is listed under the thread that
// first waited for it, so on MySQL the blocker is found by its transaction.
const ROW_WAITS = {
  mariadb: `SELECT w.trx_mysql_thread_id, b.trx_mysql_thread_id FROM information_schema.INNODB_LOCK_WAITS
    JOIN information_schema.INNODB_TRX w ON w.trx_id = requesting_trx_id
    JOIN information_schema.INNODB_TRX b ON b.trx_id = blocking_trx_id LIMIT 20000`,
  mysql: `SELECT w.PROCESSLIST_ID, COALESCE(trx_mysql_thread_id, b.PROCESSLIST_ID) FROM performance_schema.data_lock_waits
    JOIN performance_schema.threads w ON w.THREAD_ID = REQUESTING_THREAD_ID
    LEFT JOIN information_schema.INNODB_TRX ON trx_id = BLOCKING_ENGINE_TRANSACTION_ID
    LEFT JOIN performance_schema.threads b ON b.THREAD_ID = BLOCKING_THREAD_ID LIMIT 20000`
}

/** Without the privilege PROCESS, a transaction's lock on the table shows its thread. That reads every lock, and so comes second. */
const ROW_WAITS_WITHOUT_PROCESS = `SELECT DISTINCT w.PROCESSLIST_ID, b.PROCESSLIST_ID FROM performance_schema.data_lock_waits
  JOIN performance_schema.threads w ON w.THREAD_ID = REQUESTING_THREAD_ID
  JOIN performance_schema.data_locks l ON l.ENGINE_TRANSACTION_ID = BLOCKING_ENGINE_TRANSACTION_ID AND l.LOCK_TYPE = 'TABLE'
  JOIN performance_schema.threads b ON b.THREAD_ID = l.THREAD_ID LIMIT 20000`

const STRONG = "'EXCLUSIVE', 'SHARED_NO_READ_WRITE'"
const KEEPS_WRITERS_OUT = `${STRONG}, 'SHARED_NO_WRITE', 'SHARED_READ_ONLY'`

// The server lists who holds and who wants each lock, so which of those conflict is worked out here. A read or write also
// queues behind a schema change that is only waiting.
const TABLE_WAITS = `SELECT wt.PROCESSLIST_ID, bt.PROCESSLIST_ID FROM performance_schema.metadata_locks w
  JOIN performance_schema.metadata_locks b ON b.OBJECT_TYPE = w.OBJECT_TYPE AND b.OBJECT_SCHEMA <=> w.OBJECT_SCHEMA
    AND b.OBJECT_NAME = w.OBJECT_NAME AND b.OWNER_THREAD_ID <> w.OWNER_THREAD_ID
  JOIN performance_schema.threads wt ON wt.THREAD_ID = w.OWNER_THREAD_ID
  JOIN performance_schema.threads bt ON bt.THREAD_ID = b.OWNER_THREAD_ID
  WHERE w.LOCK_STATUS = 'PENDING' AND CASE
    WHEN w.LOCK_TYPE IN (${STRONG}) OR w.OBJECT_TYPE = 'USER LEVEL LOCK' THEN b.LOCK_STATUS = 'GRANTED'
    WHEN w.LOCK_TYPE IN (${KEEPS_WRITERS_OUT}) THEN b.LOCK_STATUS = 'GRANTED' AND b.LOCK_TYPE REGEXP 'WRITE|EXCLUSIVE'
    WHEN w.LOCK_TYPE = 'SHARED_UPGRADABLE' THEN b.LOCK_STATUS = 'GRANTED' AND b.LOCK_TYPE REGEXP 'UPGRADABLE|_NO_|EXCLUSIVE'
    WHEN w.LOCK_TYPE LIKE 'SHARED_WRITE%' THEN b.LOCK_TYPE IN (${KEEPS_WRITERS_OUT})
    ELSE b.LOCK_TYPE IN (${STRONG}) END LIMIT 20000`

const namesFrom = (table: string): string =>
  `SELECT PROCESSLIST_ID, ATTR_VALUE FROM performance_schema.${table} WHERE ATTR_NAME = 'program_name'`

const waitsForTable = /^(Waiting for .*lock|User lock)$/

const NEEDS = {
  mariadb: {
    rows: "waits for row locks, without GRANT PROCESS",
    tables:
      "who holds a table's lock, without performance_schema, its instrument wait/lock/metadata/sql/mdl, and SELECT on it"
  },
  mysql: {
    rows: "waits for row locks, without GRANT SELECT ON performance_schema.*",
    tables: "who holds a table's lock, without GRANT SELECT ON performance_schema.*"
  }
}

export const readLockWaits = async (run: Run): Promise<LockWaits> => {
  const ifAllowed = (text: string): Promise<ReadonlyArray<TextRow> | undefined> =>
    run({ text }).catch((error) => (isRejected(error) ? undefined : Promise.reject(error)))
  const server = (await run({ text: "SELECT VERSION()" }))[0]![0]!.includes("MariaDB") ? "mariadb" : "mysql"
  const withProcess = await ifAllowed(ROW_WAITS[server])
  const rowWaits = withProcess ?? (server === "mysql" ? await ifAllowed(ROW_WAITS_WITHOUT_PROCESS) : undefined)
  const listed = new Map((await run({ text: sessionsSql(server) })).map((row) => [Number(row[0]), row]))
  const atTables = [...listed].flatMap(([id, [, , , state]]) => (waitsForTable.test(state ?? "") ? id : []))
  const tableWaits = atTables.length > 0 ? await ifAllowed(TABLE_WAITS) : []

  const blockers = new Map(atTables.map((id) => [id, new Set<number>()]))
  for (const [waiter, blocker] of [...(rowWaits ?? []), ...(tableWaits ?? [])]) {
    const known = blockers.get(Number(waiter)) ?? new Set<number>()
    blockers.set(Number(waiter), blocker ? known.add(Number(blocker)) : known)
  }
  const involved = new Set([...blockers].flatMap(([id, others]) => [id, ...others]))
  const named =
    involved.size === 0
      ? []
      : ((await ifAllowed(namesFrom("session_connect_attrs"))) ??
        (await ifAllowed(namesFrom("session_account_connect_attrs"))))
  const names = new Map(named?.map(([id, name]) => [Number(id), name ?? undefined]))

  const sessions = [...involved].map((pid) => {
    const [, host, command, , statement, millis] = listed.get(pid) ?? []
    return {
      pid,
      waits: blockers.has(pid),
      blockedBy: [...(blockers.get(pid) ?? [])],
      site: undefined,
      applicationName: names.get(pid),
      client: host ?? undefined,
      statement: statement ?? undefined,
      idleMillis: command === "Sleep" ? Number(millis) : undefined,
      runningMillis: statement ? Number(millis) : undefined
    }
  })
  const hidesTables = atTables.length > 0 && !tableWaits?.length
  const hidesOthers =
    !withProcess &&
    sessions.some(({ pid }) => !listed.has(pid)) &&
    "what other users' sessions do, without GRANT PROCESS"
  return {
    sessions,
    unseen: hidesTables ? NEEDS[server].tables : rowWaits ? hidesOthers || undefined : NEEDS[server].rows
  }
}
