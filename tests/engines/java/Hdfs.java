import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Scanner;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.hdfs.MiniDFSNNTopology.NNConf;

/**
 * Two NameNodes, as the name service "lake", and a DataNode. Takes a directory and two ports.
 *
 * <p>Each line of input, 0 or 1, makes that NameNode the active one. The file "active" names it.
 * The line "restart" restarts both NameNodes, which ends their clients' connections.
 */
public class Hdfs {
  public static void main(String[] arguments) throws Exception {
    var service =
        new MiniDFSNNTopology.NSConf("lake")
            .addNN(new NNConf("nn0").setIpcPort(Integer.parseInt(arguments[1])))
            .addNN(new NNConf("nn1").setIpcPort(Integer.parseInt(arguments[2])));
    var configuration = new HdfsConfiguration();
    configuration.setInt("dfs.heartbeat.interval", 1);
    var cluster =
        new MiniDFSCluster.Builder(configuration, new File(arguments[0], "cluster"))
            .nnTopology(new MiniDFSNNTopology().addNameservice(service))
            .numDataNodes(1)
            .build();
    for (var input = new Scanner(System.in); input.hasNext(); ) {
      String line = input.next();
      if (line.equals("restart")) {
        cluster.restartNameNodes();
        continue;
      }
      int active = Integer.parseInt(line);
      cluster.transitionToStandby(1 - active);
      cluster.transitionToActive(active);
      cluster.triggerHeartbeats();
      // Any user may make a warehouse at the top.
      cluster.getNameNodeRpc(active).setPermission("/", new FsPermission((short) 0777));
      Files.writeString(Path.of(arguments[0], "active"), String.valueOf(active));
    }
    System.exit(0);
  }
}
