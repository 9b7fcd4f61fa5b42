import { useServer } from "./live.js"
import { startMariadb } from "./mariadb.js"
import { startPostgres } from "./postgres.js"

/** The servers that the examples and the docs' code expect. `urls` gives the variables that they read. */
export const useExampleServers = () => {
  const primary = useServer(startPostgres, "SET ROLE app; CREATE TABLE users AS SELECT 'untouched' AS marker")
  const replica = useServer(() => startPostgres({ primary }))
  const mariadb = useServer(startMariadb)

  return { primary, urls: () => ({ DATABASE_URL: primary.url, REPLICA_URL: replica.url, MYSQL_URL: mariadb.url }) }
}
