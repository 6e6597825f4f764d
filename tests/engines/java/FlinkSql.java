import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;

/** Runs each argument as a statement of streaming SQL, to its end. One with no space is a setting. */
public class FlinkSql {
  public static void main(String[] statements) throws Exception {
    var flink = TableEnvironment.create(EnvironmentSettings.inStreamingMode());
    flink.getConfig().set("parallelism.default", "1");
    for (var statement : statements) {
      if (!statement.contains(" ")) {
        var setting = statement.split("=", 2);
        flink.getConfig().set(setting[0], setting[1]);
        continue;
      }
      // The time to plan a job and submit it is not counted.
      var job = flink.executeSql(statement);
      long started = System.nanoTime();
      job.await();
      System.out.println("took " + (System.nanoTime() - started) / 1_000_000 + " ms");
    }
    System.exit(0);
  }
}
