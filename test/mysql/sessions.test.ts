// What a MySQL session keeps from its set-up, and what it must not keep from a loan.
import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { MysqlPool } from "effect-connection-pool/mysql2"
import mysql from "mysql2/promise"
import { notRun } from "../support/external.js"
import { ask, proxyTo, useServer } from "../support/live.js"
import { startMariadb } from "../support/mariadb.js"

const server = useServer(
  startMariadb,
  "CREATE TABLE logins (n int); CREATE TABLE visits (n int); CREATE TABLE items (n int); INSERT INTO items VALUES (1), (2), (3)",
  "CREATE TRIGGER greet BEFORE INSERT ON visits FOR EACH ROW SET @x = 'mine'",
  "CREATE TABLE quiet (n int); CREATE TRIGGER quietly BEFORE INSERT ON quiet FOR EACH ROW DO @x := 'mine'",
  "CREATE FUNCTION marks_quietly() RETURNS text NO SQL RETURN @x := 'mine'; CREATE VIEW quietly AS SELECT marks_quietly()",
  "CREATE PROCEDURE sets() SET @x = 'mine'",
  "CREATE PROCEDURE selects() SELECT 'mine' INTO @x",
  "CREATE PROCEDURE log_in() BEGIN INSERT INTO logins VALUES (1); SET @x = 'mine'; END",
  "CREATE PROCEDURE workspace() CREATE TEMPORARY TABLE desk SELECT 'mine' AS value",
  "CREATE PROCEDURE logged_workspace() BEGIN CALL workspace(); INSERT INTO logins VALUES (1); END",
  "CREATE PROCEDURE filled_workspace() BEGIN CALL logged_workspace(); UPDATE desk SET value = 'new'; END",
  "CREATE PROCEDURE scratches() BEGIN CREATE TEMPORARY TABLE pad (n int); CALL filled_workspace(); DROP TEMPORARY TABLE pad; END",
  "CREATE PROCEDURE renames() ALTER TABLE desk RENAME TO bench",
  "CREATE PROCEDURE locks() DO GET_LOCK('l', 0)",
  "CREATE PROCEDURE locks_desk() BEGIN CALL locks(); UPDATE desk SET value = value + 1; END",
  "CREATE PROCEDURE logged_lock() BEGIN INSERT INTO logins VALUES (1); CALL locks(); END",
  "CREATE PROCEDURE prepares() PREPARE p FROM 'SELECT ''mine'' AS value'",
  "CREATE PROCEDURE stops_clock() SET timestamp = 1000",
  "CREATE TABLE jobs (n int); CREATE PROCEDURE draws() SET @x = UUID()",
  "CREATE PROCEDURE sweeps() IF EXISTS (SELECT 1 FROM jobs) THEN DELETE FROM jobs; COMMIT; END IF",
  "CREATE PROCEDURE sweeps_desk() BEGIN CALL workspace(); CALL sweeps(); END",
  "CREATE PROCEDURE sweeps_lock() BEGIN CALL locks(); CALL sweeps(); END",
  "CREATE FUNCTION sweep() RETURNS int BEGIN IF EXISTS (SELECT 1 FROM jobs) THEN DELETE FROM jobs; END IF; RETURN 1; END",
  "CREATE FUNCTION marks() RETURNS int BEGIN SET @x = 'mine'; RETURN 1; END",
  "CREATE PROCEDURE logged_zone() BEGIN INSERT INTO logins VALUES (1); SET time_zone = '+01:00'; END",
  "CREATE TABLE notes (n int); CREATE TRIGGER note AFTER INSERT ON notes FOR EACH ROW INSERT INTO desk VALUES (UUID(), 2)",
  "CREATE VIEW marking AS SELECT marks() AS n",
  "/*!80000 GRANT SESSION_VARIABLES_ADMIN ON *.* TO app */",
  "CREATE ROLE IF NOT EXISTS other; GRANT other TO app",
  "CREATE FUNCTION promote() RETURNS int SQL SECURITY INVOKER BEGIN SET ROLE other; RETURN 1; END"
)
const single = (options) => MysqlPool.make({ url: server.url, maxSize: 1, ...options })
const setUpAsIs = (texts, options) =>
  single({ ...options, onConnect: ({ query }) => Effect.forEach([texts].flat(), (text) => query(text)) })
const right = "SELECT ON performance_schema.user_variables_by_thread"
const mayListVariables = Effect.suspend(() =>
  server.isMariadb ? Effect.void : server.during(`GRANT ${right} TO app`, `REVOKE ${right} FROM app`)
)
const setUpBy = (texts, options) => Effect.zipRight(mayListVariables, setUpAsIs(texts, options))
/** The answers of a loan that waits behind the last one, and of one that comes later. */
const after = (pool, leave, look) =>
  Effect.gen(function* () {
    const [, queued] = yield* Effect.all([ask(pool, leave), ask(pool, look)], { concurrency: 2 })
    yield* Effect.zipRight(ask(pool, leave), Effect.sleep(10))
    return [queued, yield* ask(pool, look)]
  })
const logins = Effect.map(server.sql("SELECT n FROM logins"), (rows) => rows.length)
const refusal = (remedy) => ({
  _tag: "ConnectError",
  message: expect.stringMatching(new RegExp(`${remedy}.*reset: "never"`))
})

const desk = (value) => `CREATE TEMPORARY TABLE desk SELECT ${value} AS value`
/** The server does not print such a default exactly, so this table is not copied, and its statement runs again. */
const repeatedDesk = (value) => `CREATE TEMPORARY TABLE desk (f float DEFAULT 1) SELECT ${value} AS value`
const onDesk = "SELECT value FROM desk"

describe("what onConnect leaves", () => {
  for (const [setUp, look, value] of [
    [["CALL sets()"], "SELECT @x AS value", "mine"],
    [["CALL selects()"], "SELECT @x AS value", "mine"],
    [["CALL workspace()"], "SELECT value FROM desk", "mine"],
    [["CALL workspace()", "ALTER TABLE desk ADD n int DEFAULT 5"], "SELECT n AS value FROM desk", 5],
    [["CREATE TABLE IF NOT EXISTS items (n int)", "CALL workspace()"], "SELECT value FROM desk", "mine"],
    [["CALL workspace()", "INSERT INTO logins VALUES (1)"], onDesk, "mine"],
    [["CALL workspace()", "INSERT INTO visits VALUES (1)", "SHOW CREATE TABLE desk"], onDesk, "mine"],
    [[desk(1), "BEGIN", "DELETE FROM desk", "ROLLBACK"], onDesk, 1],
    [[desk(1), "/* first */ TRUNCATE /* it */ desk -- all", "INSERT INTO desk VALUES (2)"], onDesk, 2],
    [["CALL filled_workspace()", "SHOW CREATE TABLE desk"], onDesk, "new"],
    [["/*!50000 CREATE TEMPORARY TABLE desk SELECT 1 AS value */", "SET sql_select_limit = 1"], onDesk, 1],
    [
      ["CREATE TEMPORARY TABLE desk (value varchar(1) CHARSET utf8mb4 DEFAULT '😀')", "INSERT INTO desk () VALUES ()"],
      "SELECT DEFAULT(value) AS value FROM desk",
      "😀"
    ],
    [["CALL log_in()", desk("@x"), "SET @x = 2"], onDesk, "mine"],
    [["CALL scratches()", "SHOW CREATE TABLE desk"], onDesk, "new"],
    [
      ["CALL filled_workspace()", "DO GET_LOCK('l', 0)", "SHOW CREATE TABLE desk"],
      `${onDesk} WHERE IS_USED_LOCK('l')`,
      "new"
    ],
    [
      [
        "SET max_heap_table_size = 40 * 1024 * 1024",
        "CREATE TEMPORARY TABLE desk (n int, pad char(255) CHARSET utf8mb4) ENGINE = MEMORY",
        `INSERT INTO desk (n) SELECT 1 FROM ${"a b c d e f g h i"
          .split(" ")
          .map((it) => `items ${it}`)
          .join()}`
      ],
      "SELECT COUNT(*) AS value FROM desk",
      3 ** 9
    ],
    [["CALL locks()"], "SELECT IS_USED_LOCK('l') = CONNECTION_ID() AS value", 1],
    [[desk("'l'"), "DO GET_LOCK((SELECT value FROM desk), 0)"], `${onDesk} WHERE IS_USED_LOCK('l')`, "l"],
    [[desk(1), "CALL locks_desk()", "SHOW CREATE TABLE desk"], `${onDesk} WHERE IS_USED_LOCK('l')`, 2],
    [["CALL prepares()"], "EXECUTE p", "mine"],
    [["CALL stops_clock()"], "SELECT UNIX_TIMESTAMP() AS value", 1000],
    [["SET @s = 'SELECT 1 AS value'", "PREPARE p FROM @s", "SET @s = 'DO 2'", "PREPARE q FROM @s"], "EXECUTE p", 1],
    [["PREPARE w FROM 'DELETE FROM logins WHERE 0'"], "EXECUTE w", undefined],
    [["SET @s = 'SELECT @s AS value'", "PREPARE p FROM @s", "SET @s = NULL"], "EXECUTE p", null],
    [["SET @l = UUID()", "DO GET_LOCK(@l, 0)"], "SELECT IS_USED_LOCK(@l) = CONNECTION_ID() AS value", 1],
    [["SET time_zone = '+01:00'", desk("@@time_zone"), "SET time_zone = '+05:00'"], onDesk, "+01:00"],
    [[desk("@x IS NULL"), "CALL log_in()"], onDesk, 1],
    [["SET ROLE other", desk("CURRENT_ROLE() LIKE '%other%'"), "SET ROLE NONE"], onDesk, 1],
    [[desk(1), "UPDATE desk SET value = 2", "SET SESSION TRANSACTION READ ONLY"], onDesk, 2],
    [["SET autocommit = 0", desk(1), "UPDATE desk SET value = 2", "COMMIT"], `${onDesk} WHERE NOT @@autocommit`, 2],
    [["INSERT INTO logins VALUES (LAST_INSERT_ID(7))", "SET @id = LAST_INSERT_ID()", desk("@id")], onDesk, 7],
    [["/*!40103 SET time_zone = '+01:00' */", desk("@@time_zone"), "SET time_zone = DEFAULT"], onDesk, "+01:00"],
    [["SET @s = 'it\\'s'", desk("@s"), "SET @s = 2"], onDesk, "it's"],
    [[desk(1), "USE information_schema"], "SELECT DATABASE() AS value", "information_schema"],
    [["SET @e = 1, @`é` = 2"], "SELECT @`é` AS value", 2],
    [["SET ROLE other"], "SELECT CURRENT_ROLE() LIKE '%other%' AS value", 1],
    [["SET max_join_size = 10"], "SELECT CONCAT(@@max_join_size, ' ', @@sql_big_selects + 0) AS value", "10 0"],
    [["SET sql_select_limit = 1, sql_safe_updates = 1, @x = 2"], "SELECT @@sql_select_limit + @x AS value", 3]
  ]) {
    it.scopedLive(`is there for every loan: ${setUp.join("; ")}`, () =>
      Effect.gen(function* () {
        const pool = yield* setUpBy(setUp)
        const first = yield* ask(pool, look)
        expect([first, ...(yield* after(pool, "DO @x := 0", look))]).toEqual([value, value, value])
        expect((yield* pool.stats).opened).toBe(1)
      })
    )
  }

  it.scopedLive("is filled once in each cleaning, if it is a table that no repeated statement can change", () =>
    Effect.gen(function* () {
      const pool = yield* setUpBy([desk(1), "DO GET_LOCK('l', 0)", "PREPARE p FROM 'DO 0'"])
      const inserts = ({ query }) =>
        Effect.map(query("SHOW SESSION STATUS LIKE 'Com_insert'"), ({ rows }) => rows[0].Value)
      expect(yield* after(pool, "DELETE FROM desk", onDesk)).toEqual([1, 1])
      expect(yield* pool.use(inserts)).toBe("1")
    })
  )

  it.scopedLive("keeps the type of each user variable", () =>
    Effect.gen(function* () {
      const setUp = `SET @a = 0.1e0, @b = 5e0, @c = 1e300, @d = 1.50, @e = CAST(5 AS DECIMAL), @f = -5,
        @g = CAST(5 AS UNSIGNED), @h = '5', @i = X'FF00', @j = _latin1 'a' COLLATE latin1_bin, @\`k k\` = '', @l = NULL`
      const look = "SELECT @a, @a + 0.2, @b, @c, @d, @e, @f, @g, @h, @i, COLLATION(@j), @`k k`, @l IS NULL"
      const plain = yield* Effect.acquireRelease(
        Effect.promise(() => mysql.createConnection(server.url)),
        (connection) => Effect.promise(() => connection.end())
      )
      const [rows, fields] = yield* Effect.promise(() => plain.query(setUp).then(() => plain.query(look)))
      const types = (all) => all.map(({ columnType, flags }) => [columnType, flags & 32])
      const ours = yield* (yield* setUpBy(setUp)).use(({ query }) => query(look))
      expect([ours.rows, types(ours.fields)]).toEqual([rows, types(fields)])
    })
  )

  for (const [setUp, table] of [
    ["CALL log_in()", "logins"],
    ["INSERT INTO visits VALUES (1)", "visits"],
    ["INSERT INTO quiet VALUES (1)", "quiet"]
  ]) {
    it.scopedLive(`is kept if the user may list variables, and else refused by name: ${setUp}`, () =>
      Effect.gen(function* () {
        if (!server.isMariadb) {
          const error = yield* Effect.flip(setUpAsIs(setUp))
          expect(error).toMatchObject(refusal("GRANT SELECT ON performance_schema.user_variables_by_thread"))
          expect(error.message).toContain(setUp.slice(0, 11))
        }
        yield* server.sql(`DELETE FROM ${table}`)
        expect(yield* after(yield* setUpBy(setUp), "DO @x := 0", "SELECT @x AS value")).toEqual(["mine", "mine"])
        expect(yield* server.sql(`SELECT n FROM ${table}`)).toHaveLength(1)
      })
    )
  }

  for (const setUp of ["CALL draws()", "SELECT * FROM marking", "SELECT * FROM quietly"]) {
    it.scopedLive(`keeps its first value, or is refused if the user may not list variables: ${setUp}`, () =>
      Effect.gen(function* () {
        if (!server.isMariadb) expect((yield* Effect.flip(setUpAsIs(setUp))).message).toContain(`"${setUp}"`)
        const pool = yield* setUpBy([setUp, desk(1)])
        const first = yield* ask(pool, "SELECT @x AS value")
        expect(first).not.toBeNull()
        expect(yield* after(pool, "DO @x := 0", "SELECT @x AS value")).toEqual([first, first])
      })
    )
  }

  for (const [setUp, replaced] of [
    [["CALL sweeps()"], false],
    [["CALL sweeps()", desk(1)], false],
    [["CALL sweeps_desk()"], true],
    [["CALL sweeps_lock()"], true],
    [[desk("sweep()")], false],
    [[repeatedDesk("sweep()")], true]
  ]) {
    it.scopedLive(`never writes again, though it wrote nothing at first: ${setUp.join("; ")}`, () =>
      Effect.gen(function* () {
        if (!server.isMariadb && setUp[0].includes("sweep()")) notRun("Oracle's MySQL itself refuses that statement")
        yield* Effect.zipRight(server.sql("DELETE FROM jobs"), mayListVariables)
        let connects = 0
        const pool = yield* single({
          onConnect: ({ query }) => Effect.forEach(connects++ ? [] : setUp, (text) => query(text))
        })
        yield* ask(pool, "INSERT INTO jobs VALUES (1)")
        expect([yield* ask(pool, "SELECT COUNT(*) AS value FROM jobs"), connects]).toEqual([1, replaced ? 2 : 1])
      })
    )
  }

  for (const [setUp, quoted] of [
    [[desk(1), "CALL renames()"], "renames.*SHOW CREATE"],
    [["CREATE TEMPORARY TABLE desk (at timestamp NULL, day date AS (DATE(at)) STORED)"], "time zone.*VIRTUAL"],
    [["CALL workspace()", "INSERT INTO visits VALUES (1)"], "visits.*whose name the pool does not know.*SHOW CREATE"],
    [["CALL log_in()", repeatedDesk("@x"), "SET @x = 2"], "log_in.*nothing changes later"],
    [["CALL logged_zone()", repeatedDesk("NOW()")], "logged_zone.*put that statement last"],
    [["INSERT INTO logins VALUES (1)", repeatedDesk("LAST_INSERT_ID()")], "LAST_INSERT_ID.*in a variable"]
  ]) {
    it.scopedLive(`is refused where it depends on what is not repeated: ${setUp.join("; ")}`, () =>
      Effect.map(Effect.flip(setUpBy(setUp)), (error) => expect(error).toMatchObject(refusal(quoted)))
    )
  }

  it.scopedLive("on Oracle's MySQL, needs a further right only for a procedure that makes a table", () =>
    Effect.gen(function* () {
      if (server.isMariadb) notRun("MariaDB allows temporary tables in any XA transaction")
      const admin = "SESSION_VARIABLES_ADMIN ON *.*"
      yield* Effect.zipRight(server.during(`REVOKE ${admin} FROM app`, `GRANT ${admin} TO app`), mayListVariables)
      expect(yield* Effect.flip(setUpAsIs("CALL workspace()"))).toMatchObject(refusal("GRANT SESSION_VARIABLES_ADMIN"))
      expect(yield* after(yield* setUpAsIs([desk(1), "CALL locks()"]), "DELETE FROM desk", onDesk)).toEqual([1, 1])
    })
  )

  it.scopedLive("is refused where a routine that makes a table could write beyond a rollback", () =>
    Effect.gen(function* () {
      yield* server.during("CREATE TABLE old (n int) ENGINE = MyISAM", "DROP TABLE old")
      expect(yield* Effect.flip(Effect.scoped(setUpBy("CALL workspace()")))).toMatchObject(refusal("CALL workspace"))
      const plain = yield* setUpBy("CREATE TEMPORARY TABLE desk (value varchar(9))")
      expect(yield* ask(plain, "SELECT count(*) AS value FROM desk")).toBe(0)
    })
  )

  for (const [what, ...texts] of [
    ["what a trigger put there", desk("UUID() AS id, 1"), "INSERT INTO notes VALUES (1)"],
    ["what a join put there", desk("UUID() AS id, 1"), "UPDATE desk, items SET value = 2, n = n + 0"],
    ["random values and clocks", desk("UUID() AS id, NOW(6) AS at, RAND()"), "INSERT INTO logins VALUES (1)"],
    ["more than fits one statement", `${desk("REPEAT(UUID(), 1000)")} FROM items a, items b, items c`],
    [
      "values of every kind, under unusual settings",
      "SET time_zone = '+05:30', sql_mode = 'ANSI_QUOTES,NO_AUTO_VALUE_ON_ZERO,NO_BACKSLASH_ESCAPES'",
      `CREATE TEMPORARY TABLE "desk" (id int AUTO_INCREMENT PRIMARY KEY, "é b" float, c double, d decimal(30, 10), e timestamp(6) NULL,
        f bit(9), g varbinary(9), h text CHARSET utf8mb4, i text CHARSET latin1, j enum('2', '1'), k set('a', 'b'), l json, m point,
        n date, o year, p bigint unsigned, q char(3), r double AS (c * 2), s time(3) DEFAULT '-1:2:3.4')`,
      `INSERT INTO desk (id, "é b", c, d, e, f, g, h, i, j, k, l, m, n, o, p, q) VALUES (0, 1.2345678, RAND(), -0.0000000001, NOW(6),
        b'100000001', X'FF0027', '😀\\', 'é', '1', 'a,b', '{"a": [1.0, null]}', POINT(1, 2), '0000-00-00', 0, 18446744073709551615, '')`,
      "INSERT INTO desk (q) VALUES ('a'), ('b')",
      "DELETE FROM desk WHERE q = 'b'"
    ]
  ]) {
    it.scopedLive(`has the very rows that onConnect saw last: ${what}`, () =>
      Effect.gen(function* () {
        yield* mayListVariables
        // A prepared statement gives exact numbers. The definition has the next id.
        const lookAtRows = ({ client }) =>
          Effect.promise(async () => [
            (await client.promise().execute("SELECT * FROM desk"))[0],
            (await client.promise().query("SHOW FULL COLUMNS FROM desk"))[0],
            /AUTO_INCREMENT=\d+/.exec(
              (await client.promise().query("SHOW CREATE TABLE desk"))[0][0]["Create Table"]
            )?.[0]
          ])
        const seen = []
        const onConnect = (it) =>
          Effect.forEach(texts, (text) => it.query(text)).pipe(
            Effect.andThen(lookAtRows(it)),
            Effect.map((rows) => seen.push(rows))
          )
        const pool = yield* single({ onConnect, dateStrings: true, supportBigNumbers: true })
        const loan = pool.use((it) => Effect.tap(lookAtRows(it), it.query("DELETE FROM desk")))
        expect(yield* Effect.replicateEffect(loan, 3)).toEqual(Array(3).fill(seen[0]))
        expect([seen.length, seen[0][0].length > 0]).toEqual([1, true])
      })
    )
  }

  it.scopedLive("on Oracle's MySQL, is refused where a copy would change a JSON value", () =>
    Effect.gen(function* () {
      if (server.isMariadb) notRun("MariaDB keeps JSON as text")
      for (const value of ["1.50", "DATE '2020-01-01'"])
        expect(yield* Effect.flip(Effect.scoped(setUpBy(desk(`JSON_ARRAY(${value})`))))).toMatchObject(
          refusal("date or a decimal")
        )
    })
  )

  it.scopedLive("on MariaDB, draws from a stored sequence once, or is refused", () =>
    Effect.gen(function* () {
      if (!server.isMariadb) notRun("Oracle's MySQL has no sequences")
      yield* server.sql("CREATE SEQUENCE stored NOCACHE")
      const pool = yield* setUpBy(desk("NEXTVAL(stored)"))
      expect(yield* after(pool, "DO 0", "SELECT next_not_cached_value AS value FROM stored")).toEqual([2, 2])
      expect(yield* Effect.flip(setUpBy([repeatedDesk("NEXTVAL(stored)")]))).toMatchObject(refusal("`stored`"))
    })
  )

  it.scopedLive("is copied for an administrator too, whose cleaning sets the resource group", () =>
    Effect.gen(function* () {
      if (server.isMariadb) notRun("MariaDB has no resource groups")
      yield* server.during("GRANT RESOURCE_GROUP_USER ON *.* TO app", "REVOKE RESOURCE_GROUP_USER ON *.* FROM app")
      expect(yield* ask(yield* setUpBy(["CALL filled_workspace()", "SHOW CREATE TABLE desk"]), onDesk)).toBe("new")
    })
  )

  it.scopedLive("is refused where a temporary table is too large to send for every loan", () =>
    Effect.map(Effect.flip(setUpBy(`${desk("REPEAT('x', 3000000)")} FROM items`)), (error) =>
      expect(error).toMatchObject(refusal("over 16 MB"))
    )
  )

  it.scopedLive("on MariaDB, has a temporary sequence that never goes back", () =>
    Effect.gen(function* () {
      if (!server.isMariadb) notRun("Oracle's MySQL has no sequences")
      const pool = yield* setUpBy(["CREATE TEMPORARY SEQUENCE tickets", "DO NEXTVAL(tickets)"])
      const draw = "SELECT NEXTVAL(tickets) AS value"
      expect(yield* after(pool, draw, draw)).toEqual([2, 2])
    })
  )

  for (const setUp of ["CALL logged_workspace()", "CALL logged_lock()"]) {
    it.scopedLive(`is refused where bringing it back would write again: ${setUp}`, () =>
      Effect.gen(function* () {
        yield* server.sql("DELETE FROM logins")
        expect(yield* Effect.flip(setUpBy(setUp))).toMatchObject(refusal("a statement of its own"))
        expect(yield* logins).toBe(1)
      })
    )
  }
})

describe("the next borrower does not see", () => {
  it.scopedLive("the rows that a loan found, nor a role that a function took", () =>
    Effect.gen(function* () {
      for (const compress of [false, true]) {
        const pool = yield* single({ compress })
        expect(yield* after(pool, "SELECT * FROM items", "SELECT FOUND_ROWS() > 1 AS value")).toEqual([0, 0])
        const role = yield* ask(pool, "SELECT CURRENT_ROLE() AS value")
        expect(yield* after(pool, "SELECT promote()", "SELECT CURRENT_ROLE() AS value")).toEqual([role, role])
      }
    })
  )

  it.scopedLive("on MariaDB, the statements that a loan ran after a function had turned the profiler on", () =>
    Effect.gen(function* () {
      if (!server.isMariadb) notRun("on Oracle's MySQL, a function cannot start the profiler")
      yield* server.sql("CREATE FUNCTION record() RETURNS int BEGIN SET profiling = 1; RETURN 1; END")
      const pool = yield* single()
      const profiles = ({ query }) => Effect.map(query("SHOW PROFILES"), ({ rows }) => JSON.stringify(rows))
      const loan = (c) =>
        Effect.zipRight(Effect.all([c.query("SELECT record()"), c.query("SELECT 'secret'")]), profiles(c))
      expect(yield* pool.use(loan)).toContain("secret")
      expect(yield* pool.use(profiles)).toBe("[]")
    })
  )

  it.scopedLive("a SET GLOBAL that came after its connection was opened", () =>
    Effect.gen(function* () {
      const pool = yield* single()
      const look = "SELECT CONCAT_WS(' ', @@time_zone, @@sql_mode, @@autocommit, 1 / 3) AS value"
      const before = yield* ask(pool, look)
      yield* server.during(
        "SET GLOBAL time_zone = '+05:00', GLOBAL sql_mode = 'ANSI', GLOBAL div_precision_increment = 9",
        "SET GLOBAL time_zone = DEFAULT, GLOBAL sql_mode = DEFAULT, GLOBAL div_precision_increment = DEFAULT"
      )
      expect(yield* after(pool, "SET @x = 1", look)).toEqual([before, before])
      expect(yield* ask(yield* single(), look)).toContain("+05:00")
    })
  )

  it.scopedLive("on MariaDB, the last value of a sequence, wherever that is read", () =>
    Effect.gen(function* () {
      if (!server.isMariadb) notRun("only MariaDB has sequences")
      yield* server.sql(
        "CREATE SEQUENCE numbers; CREATE TABLE numbered (n int DEFAULT NEXTVAL(numbers))",
        "CREATE VIEW peek AS SELECT LASTVAL(numbers) AS value",
        "CREATE FUNCTION peek() RETURNS int RETURN LASTVAL(numbers)"
      )
      const pool = yield* single()
      for (const look of ["SELECT * FROM peek", "SELECT peek() AS value", "SELECT LASTVAL(numbers) AS value"])
        expect(yield* after(pool, "INSERT INTO numbered VALUES ()", look)).toEqual([null, null])
    })
  )

  it.scopedLive("on Oracle's MySQL, a loan's resource group, though it does that of onConnect", () =>
    Effect.gen(function* () {
      if (server.isMariadb) notRun("only Oracle's MySQL has resource groups")
      yield* server.during("CREATE RESOURCE GROUP slow TYPE = USER", "DROP RESOURCE GROUP slow FORCE")
      yield* server.sql(
        "GRANT RESOURCE_GROUP_USER ON *.* TO app; GRANT SELECT ON performance_schema.threads TO app",
        "CREATE FUNCTION slow_down() RETURNS int BEGIN SET RESOURCE GROUP slow; RETURN 1; END"
      )
      const look =
        "SELECT RESOURCE_GROUP AS value FROM performance_schema.threads WHERE PROCESSLIST_ID = CONNECTION_ID()"
      const pool = yield* single()
      for (const leave of ["SET RESOURCE GROUP slow", "SELECT slow_down()"])
        expect(yield* after(pool, leave, look)).toEqual(["USR_default", "USR_default"])
      const slowed = yield* setUpBy("SET RESOURCE GROUP slow")
      expect(yield* after(slowed, "SET RESOURCE GROUP USR_default", look)).toEqual(["slow", "slow"])
    })
  )
})

it.scopedLive("it connects while the server's own variables change", () =>
  Effect.gen(function* () {
    const proxy = Object.assign(yield* proxyTo(server), { delay: 5 })
    let size = 200
    const change = Effect.suspend(() =>
      server.sql(`SET GLOBAL host_cache_size = ${size++}; INSERT INTO logins VALUES (0)`)
    )
    yield* Effect.forkScoped(Effect.forever(Effect.uninterruptible(change)))
    for (let start = 0; start < 3; start++)
      expect(yield* ask(yield* single({ url: server.urlAt(proxy.port) }), "SELECT 1 AS value")).toBe(1)
  })
)

it.scopedLive("under a server-wide max_join_size, statements can still be cancelled", () =>
  Effect.gen(function* () {
    yield* server.during("SET GLOBAL init_connect = 'SET max_join_size = 1000'", "SET GLOBAL init_connect = ''")
    const pool = yield* single()
    yield* Effect.ignore(Effect.timeout(ask(pool, "DO SLEEP(60)"), 100))
    expect([yield* ask(pool, "SELECT @@max_join_size AS value"), (yield* pool.stats).opened]).toEqual([1000, 1])
  })
)
